"""What families of losses share. A loss holds a part; the part keeps its tensors on the loss."""

"""Sphinx's settings for `make docs`. The pages are in the folder above."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path(__file__).parent))

import rlcore

project = "rlcore"
release = rlcore.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "docstrings", "front_page", "reference"]
exclude_patterns = ["site"]

myst_heading_anchors = 3
smartquotes_action = "D"  # Dashes only: prose quotes keys, such as "next", that must survive a copy.

add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

# Every name in these modules' __all__ is documented, under the first module that has it.
reference_modules = [
    "rlcore.objectives",
    "rlcore.objectives.multiagent",
    "rlcore.objectives.value",
    "rlcore.objectives.value.functional",
    "rlcore.objectives.utils",
    "rlcore.objectives.functional",
    "rlcore",
    "rlcore.modules",
    "rlcore.toy",
]
# Classes whose objects a user is handed and never builds. Only the members that these pages name are public.
reference_handed = [
    "rlcore.batch.transitions.Transitions",
    "rlcore.batch.transitions.Frame",
    "rlcore.functional.reduction.Reducer",
    "rlcore.networks.network.Network",
    "rlcore.networks.policy.Policy",
]
reference_handed_pages = ["extending.md", "networks.md"]

html_theme = "furo"
html_title = f"rlcore {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_show_sourcelink = False
html_copy_source = False

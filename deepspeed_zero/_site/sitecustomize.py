"""Python imports this as it starts, in the processes whose PYTHONPATH `install_in_children` has set."""

import importlib.machinery
import importlib.util
import os
import runpy
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

# A script may also start the Python of another environment, which is left alone.
if importlib.util.find_spec("deepspeed_zero") is not None:
    runpy.run_path(os.path.join(os.path.dirname(_folder), "_install.py"))["install"]()

# Python imports one module of this name, and this one hides that of the system or the user.
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden is not None and _hidden.loader is not None:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])

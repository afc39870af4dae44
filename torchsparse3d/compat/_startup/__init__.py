"""The folder that `run` puts on PYTHONPATH, for Python to find its `sitecustomize`."""

raise ModuleNotFoundError("No module named 'cupy'", name="cupy")

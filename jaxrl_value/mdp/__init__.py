"""The finite model, its catalogue, and the files and arrays that it is read from."""

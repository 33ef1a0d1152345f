"""From files and arrays to crops of faces, in NumPy and OpenCV."""

"""Models as data, and the code that scores them. Needs only NumPy, Arrow and Numba."""

"""The readable definition of every operator, in NumPy. It takes any valid problem and compiles nothing."""

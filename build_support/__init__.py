"""The build: selecting a CUDA compiler and architectures, and running CMake."""

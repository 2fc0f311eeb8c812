"""Declares the native module. The metadata is in pyproject.toml."""

from setuptools import Extension, setup

from build_support.extension import CMakeBuild

setup(ext_modules=[Extension("survext._core", sources=[])], cmdclass={"build_ext": CMakeBuild})

"""Optimiser steps on 16-bit and 8-bit formats in one pass, compiled by numba."""

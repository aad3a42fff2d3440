"""Distributed vectors and matrices, eigensolvers and GTH elimination."""

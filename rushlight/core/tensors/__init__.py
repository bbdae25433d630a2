"""Weights as files store them: tensors, their block formats, lazy views of them, and the settings beside them."""

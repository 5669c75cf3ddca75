"""The runs page, and what its routes answer. The sidecar and the TensorBoard tab both serve it."""

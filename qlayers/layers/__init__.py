"""The `torch.nn` layers. Import them from `qlayers`."""

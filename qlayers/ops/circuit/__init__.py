"""Parametrised circuits of qubits, and their readout."""

"""Quantize weight matrices to units, using Hessians from calibration text.

An error E in a weight matrix adds about tr(G E H E^T) / 2 to the KL divergence, where H (inputs) and G (outputs) are
the Kronecker factors of the Fisher information. In the order that data flows, the modules are:

- `statistics` and `hessian` estimate H and G.
- `transform` damps them, applies incoherence processing (`scales` and Hadamard rotations) and factors them.
- `rates` allocates a bit rate to each cell, by its `sensitivity`.
- `ldlq` sweeps over the rings with error feedback, and `rings` quantizes them with the codes of `codebook`.
- `encode` runs those three steps for a batch of `groups`, `packing` makes the units, and `retries` checks them.
- `drift` and `regression` adjust each group's target for the error of the groups before it.

Throughout, a group's members are concatenated by rows, and R and C are its row and column counts after padding each
member to whole cells. A row block is 64 rows. A stripe is the rows of one diagonal block of G. B is the
number of groups in a batch.
"""

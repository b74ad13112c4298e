"""Files on disk: LMDB environments, generations and the stored format. Nothing here imports Numba."""

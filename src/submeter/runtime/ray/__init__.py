"""Berths as Ray actors. Only `driver` and `actor` import Ray, and neither runs in a gateway's process."""

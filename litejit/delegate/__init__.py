"""The back ends, which claim nodes, compile them and run them. `backend` is the interface that they share."""

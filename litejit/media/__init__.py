"""Users' photos, sounds, arrays, labels and text: reading them, fitting them to a model, and showing them."""

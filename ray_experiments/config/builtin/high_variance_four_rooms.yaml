description: The Collision paper's grid on High-variance Four Rooms.
extends: collision
task: high_variance_four_rooms
steps: 50000

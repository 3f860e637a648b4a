description: The eleven algorithms on Collision and both Four Rooms, with one setting for all three.
extends: [collision, four_rooms, high_variance_four_rooms]

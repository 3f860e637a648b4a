name: race
runs: 4
race: true
select: {reach: 15, prefer: {size: min}}
functions: {Scale: agents.py:scale}
algorithms: {Scale: {size: [1, 2, 3, 4, 5, 6]}}

pattern:
  layers:
    - full
    - causal
    - block: 8
      causal: {}
    - block: 8
      all:
        - causal: {tokens: true}
        - window: {last: 2}
    - window: {last: 7}
    - window: {before: 3, after: 2, dilation: 4}
    - chunks: {size: 9}
    - stride: {every: 7}
    - columns: {first: 3}
    - columns: {every: 9, offset: 2, width: 3, shift_per_head: -4}
    - rows: {at: [-1, 0, 17, 900]}
    - block: 8
      global: {at: [-1]}
    - random: {per_row: 3, seed: 0}
    - random: {per_row: 40, seed: 18446744073709551615, per_head: true}
    - block: 4
      random: {per_row: 2, seed: 5, among: past}
    - neighborhood: {grid: [6, 10], size: [3, 5]}
    - neighborhood: {grid: [6, 10], size: [3, 3], dilation: [1, 2], edges: clip}
    - block: 16
      matrix: {file: saved.a61caa477e33.npz}
    - any:
        - stride: {every: 11}
        - not:
            window: {before: 30, after: 30}
    - heads:
        - chunks: {size: 20}
        - rows: {first: 5}
    - all:
        - any:
            - window: {last: 5}
            - columns: {first: 4}
        - causal: {tokens: true}

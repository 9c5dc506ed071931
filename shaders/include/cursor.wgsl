// `ops::Cursor`.

struct Cursor { position: u32, row: u32, tokens: array<u32, 16> }

// `ops::Draw` and `ops::Pick`.

struct Draw {
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    seed: array<u32, 2>,
    known_token: u32,
    top_logprobs: u32,
    opens: u32,
}

struct Pick { token: u32, logprob: f32, non_finite: u32 }

var<storage, read> draws: array<Draw>;

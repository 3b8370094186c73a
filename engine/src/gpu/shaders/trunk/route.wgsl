// Picks a token's experts from the router's logits. Each thread counts the experts that beat its
// own, and that count is its place among the routes.

@group(0) @binding(0) var<storage, read> logits: array<f32>;
@group(0) @binding(1) var<storage, read> selection_bias: array<f32>;
@group(0) @binding(2) var<storage, read_write> routes: array<vec2u>;

struct Router {
    experts: u32,
    stride: u32,
    top_k: u32,
    shared_experts: u32,
    normalize: u32,
    scale: f32,
}

var<immediate> router: Router;
var<workgroup> keys: array<u32, THREADS * OWN>;

// Orders all floats, so that even NaN leaves no place unfilled.
fn ordered(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, 0u - bits, bits >= 0x80000000u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    var scores: array<f32, OWN>;
    var largest = LOWEST;
    for (var i = 0u; i < OWN; i++) { // unrolled
        let expert = thread + i * THREADS;
        keys[expert] = 0u;
        if expert < router.experts {
            scores[i] = logits[group.x * router.stride + expert];
            largest = max(largest, scores[i]);
            var key = scores[i];
            if SIGMOID == 1u {
                scores[i] = sigmoid(scores[i]);
                key = scores[i] + selection_bias[expert];
            }
            keys[expert] = ordered(key);
        }
    }
    largest = reduce(thread, vec4f(largest), true).x;

    var places: array<u32, OWN>;
    // Of the chosen scores, and of all.
    var sums = vec4f();
    for (var i = 0u; i < OWN; i++) { // unrolled
        let expert = thread + i * THREADS;
        places[i] = router.top_k;
        if expert < router.experts {
            let key = keys[expert];
            var place = 0u;
            for (var first = 0u; first < router.experts; first += 16u) {
                for (var j = 0u; j < 16u; j++) { // unrolled
                    let other = keys[first + j];
                    place += u32((other > key) | ((other == key) & (first + j < expert)));
                }
            }
            places[i] = place;
            if SIGMOID == 0u {
                scores[i] = exp(scores[i] - largest);
            }
            sums += vec4f(select(0.0, scores[i], place < router.top_k), scores[i], 0.0, 0.0);
        }
    }
    sums = reduce(thread, sums, false);

    let divisor = select(select(sums.y, 1.0, SIGMOID == 1u), sums.x + 1e-20, router.normalize != 0u);
    let first = group.x * (router.top_k + router.shared_experts);
    for (var i = 0u; i < OWN; i++) { // unrolled
        if places[i] < router.top_k {
            let weight = scores[i] / divisor * router.scale;
            routes[first + places[i]] = vec2u(thread + i * THREADS, bitcast<u32>(weight));
        }
    }
    for (var i = thread; i < router.shared_experts; i += THREADS) {
        routes[first + router.top_k + i] = vec2u(router.experts + i, bitcast<u32>(1.0f));
    }
}

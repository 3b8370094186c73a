// Picks a token's TOP_K of EXPERTS from the router's logits, best first. A TEAM of threads, part of
// one subgroup or a single thread, searches again for each place. `expert_terms` has each expert's
// selection bias, and then each one's scale.

const ROUTES = TOP_K + SHARED;
const NOBODY = 0xffffffffu;
const LOGITS = EXPERTS + GATES_SHARED * SHARED;
const GROUP_SIZE = EXPERTS / GROUPS;

// A thread's share of the experts' keys.
alias Keys = array<u32, (EXPERTS + TEAM - 1u) / TEAM>;

struct Choice {
    key: u32,
    expert: u32,
}

fn logit(token: u32, expert: u32) -> f32 {
    return logits[token * ((LOGITS + 31u) / 32u * 32u) + expert];
}

// The score of a logit, unless a softmax gives it. SIGMOID is 2 for the root of a softplus.
fn squash(value: f32) -> f32 {
    return select(sigmoid(value), sqrt(softplus(value)), SIGMOID == 2u);
}

// What experts are chosen by.
fn merit(token: u32, expert: u32) -> f32 {
    let value = logit(token, expert);
    if SIGMOID > 0u {
        return squash(value) + expert_terms[expert];
    }
    return value;
}

// Orders all floats between 0 and NOBODY, so that even NaN leaves no place unfilled.
fn key_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return clamp(select(bits | 0x80000000u, 0u - bits, bits >= 0x80000000u), 1u, NOBODY - 1u);
}

// Of equal scores, the lower index wins.
fn beats(one: Choice, other: Choice) -> bool {
    return (one.key > other.key) | ((one.key == other.key) & (one.expert < other.expert));
}

fn keys_of(member: u32, token: u32) -> Keys {
    var keys: Keys;
    for (var i = 0u; i * TEAM < EXPERTS; i++) {
        let expert = i * TEAM + member;
        keys[i] = select(0u, key_of(merit(token, min(expert, EXPERTS - 1u))), expert < EXPERTS);
    }
    return keys;
}

// The best expert that `last` beats, in the groups that have a bit in `open`.
fn next_choice(member: u32, keys: ptr<function, Keys>, last: Choice, open: u32) -> Choice {
    var best = Choice(0u, NOBODY);
    for (var i = 0u; i * TEAM < EXPERTS; i++) {
        let own = Choice((*keys)[i], i * TEAM + member);
        let is_open = GROUPS == 1u || ((open >> (own.expert / GROUP_SIZE)) & 1u) == 1u;
        if is_open & beats(last, own) & (own.key > best.key) {
            best = own;
        }
    }
    for (var mask = 1u; mask < TEAM; mask *= 2u) {
        let other = Choice(swap(best.key, mask), swap(best.expert, mask));
        if beats(other, best) {
            best = other;
        }
    }
    return best;
}

// A bit for each of the USED_GROUPS groups whose two best experts have the largest sum.
fn open_groups(member: u32, token: u32) -> u32 {
    if GROUPS == 1u {
        return 1u;
    }
    var own_keys = keys_of(member, token);
    var keys: array<u32, GROUPS>;
    for (var group = 0u; group < GROUPS; group++) {
        let best = next_choice(member, &own_keys, Choice(NOBODY, 0u), 1u << group);
        let second = next_choice(member, &own_keys, best, 1u << group);
        keys[group] = key_of(merit(token, best.expert) + merit(token, second.expert));
    }
    var open = 0u;
    for (var group = 0u; group < GROUPS; group++) {
        var ahead = 0u;
        for (var other = 0u; other < GROUPS; other++) {
            ahead += u32(beats(Choice(keys[other], other), Choice(keys[group], group)));
        }
        open |= u32(ahead < USED_GROUPS) << group;
    }
    return open;
}

fn expert_at(member: u32, token: u32, place: u32) -> u32 {
    if place >= TOP_K {
        return EXPERTS + place - TOP_K;
    }
    var own_keys = keys_of(member, token);
    let open = open_groups(member, token);
    var choice = Choice(NOBODY, 0u);
    for (var passed = 0u; passed <= place; passed++) {
        choice = next_choice(member, &own_keys, choice, open);
    }
    return choice.expert;
}

// An expert's score, which for a softmax is still to be divided by the sum of all.
fn score(token: u32, expert: u32, best: u32) -> f32 {
    let own = logit(token, expert);
    return select(exp(own - logit(token, best)), squash(own), SIGMOID > 0u);
}

fn write_routes(member: u32, token: u32) {
    var chosen: array<u32, TOP_K>;
    var own_keys = keys_of(member, token);
    let open = open_groups(member, token);
    var choice = Choice(NOBODY, 0u);
    var divisor = 1e-20;
    for (var place = 0u; place < TOP_K; place++) {
        choice = next_choice(member, &own_keys, choice, open);
        chosen[place] = choice.expert;
        divisor += score(token, choice.expert, chosen[0]);
    }
    if NORMALIZE == 0u && SIGMOID > 0u {
        divisor = 1.0;
    } else if NORMALIZE == 0u {
        divisor = 0.0;
        for (var expert = member; expert < EXPERTS; expert += TEAM) {
            divisor += score(token, expert, chosen[0]);
        }
        for (var mask = 1u; mask < TEAM; mask *= 2u) {
            divisor += bitcast<f32>(swap(bitcast<u32>(divisor), mask));
        }
    }
    for (var place = member; place < ROUTES; place += TEAM) {
        var route = Route(EXPERTS + place - TOP_K, 1.0);
        if place < TOP_K {
            let weight = score(token, chosen[place], chosen[0]) / divisor;
            let scale = bitcast<f32>(SCALE_BITS) * expert_terms[EXPERTS + chosen[place]];
            route = Route(chosen[place], weight * scale);
        } else if GATES_SHARED == 1u {
            route.weight = sigmoid(logit(token, route.expert));
        }
        routes[token * ROUTES + place] = route;
    }
}

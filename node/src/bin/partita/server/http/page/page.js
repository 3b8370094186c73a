// The cluster, as /status describes it.

const POLL_MILLISECONDS = 1000;
const byId = (id) => document.getElementById(id);

// Asks for the API key if the server wants one. The browser keeps it until the tab is closed.
async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  byId("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
};

const percent = (part) => `${Math.round(100 * Math.min(part, 1))}%`;
const seconds = (duration) => duration.secs + duration.nanos / 1e9;

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// How fast the counter that `read` picks has grown, per second.
function rate(status, earlier, read) {
  const growth = earlier?.model ? read(status) - read(earlier) : 0;
  return growth > 0 ? growth / (status.time - earlier.time) : 0;
}

function link({ round_trip_seconds: trip, link_bytes_per_second: bytes }) {
  const speed = bytes < 125e6 ? `${Math.round(bytes / 125e3)} Mbit/s` : `${(bytes / 125e6).toFixed(1)} Gbit/s`;
  return `link ${(1000 * trip).toFixed(2)} ms, ${speed}`;
}

// The best single machine beside this plan, both as predicted for one answer.
function showAlone({ prediction }) {
  byId("alone").hidden = !prediction;
  if (!prediction) return;
  const { decode_seconds: together, alone_decode_seconds: alone, alone_rank: rank } = prediction;
  const speed = (seconds) => (1 / seconds).toFixed(1);
  byId("alone").lastChild.replaceChildren(
    alone ? `${speed(alone)} tokens/s` : "none has room",
    element("small", "", `${alone ? `on ${rank}; ` : ""}this plan ${speed(together)}`),
  );
}

function rankCard(name, status, earlier) {
  const own = (snapshot) => snapshot.ranks.find((rank) => rank.name === name);
  const load = (field) => percent(rate(status, earlier, (snapshot) => own(snapshot) && seconds(own(snapshot)[field])));
  const rank = own(status);
  const share = Object.assign(element("progress"), { value: rank.share, ariaLabel: "Share of the weights" });
  return element(
    "div",
    "rank",
    element("span", `badge ${rank.state}`, rank.state.replace("_", " ")),
    element("strong", "", name),
    element("small", "", rank.device),
    share,
    element("small", "", `${percent(rank.share)} of the weights, ${size(rank.weight_bytes)}`),
    rank.memory_bytes ? element("small", "", `memory ${size(rank.memory_bytes)}`) : "",
    rank.state === "present" && rank.link_bytes_per_second ? element("small", "", link(rank)) : "",
    rank.exchanges ? element("small", "", `busy ${load("compute_time")}, waited for ${load("wait_time")}`) : "",
    element("small", "problem", rank.problem ?? ""),
  );
}

function stages(status, earlier) {
  const box = (className, title, names) => {
    const cards = names.map((name) => rankCard(name, status, earlier));
    return element("li", className, element("h3", "", title), element("div", "ranks", ...cards));
  };
  const planned = status.stages;
  const boxes = planned.map(({ first_layer: first, layers, split, ranks }) =>
    box("stage", `Layers ${first}–${first + layers - 1}${ranks.length > 1 ? `, split by ${split}` : ""}`, ranks),
  );
  const idle = status.ranks.map((rank) => rank.name).filter((name) => !planned.some(({ ranks }) => ranks.includes(name)));
  return idle.length ? [...boxes, box("stage spare", "In no stage", idle)] : boxes;
}

function showHealth(health, problem) {
  // Screen readers announce every change of these two.
  if (byId("health").textContent !== health) Object.assign(byId("health"), { textContent: health, className: `badge ${health}` });
  if (byId("problem").textContent !== problem) byId("problem").textContent = problem;
}

function show(status, earlier) {
  showHealth(status.health, status.problem ?? "");
  byId("loading").hidden = !status.loading;
  if (status.loading) {
    const { step, done_bytes: done, total_bytes: total } = status.loading;
    byId("loading").firstChild.textContent = `${step}: ${size(done)} of ${size(total)}`;
    byId("loading").lastChild.value = done / (total || 1);
  }
  if (!status.model) return;
  const speed = (counter) => `${rate(status, earlier, (snapshot) => snapshot[counter]).toFixed(1)} tokens/s`;
  byId("model").textContent = status.model;
  byId("generated").textContent = speed("generated_tokens");
  showAlone(status);
  byId("computed").textContent = speed("computed_tokens");
  byId("requests").textContent = `${status.running} + ${status.waiting} waiting`;
  byId("cache").textContent = `${percent(status.kv_pages_used / (status.kv_pages || 1))} in use`;
  byId("stages").replaceChildren(...stages(status, earlier));
  const line = ({ time, text }) => element("li", "", element("time", "", new Date(1000 * time).toLocaleTimeString()), text);
  byId("events").replaceChildren(...status.events.slice(0, 10).map(line));
}

async function poll(earlier) {
  let status;
  try {
    status = { ...(await (await call("status")).json()), time: performance.now() / 1000 };
    show(status, earlier);
  } catch (error) {
    showHealth(byId("login").hidden ? "unreachable" : "locked", byId("login").hidden ? error.message : "");
  }
  setTimeout(() => poll(status), POLL_MILLISECONDS);
}

poll();

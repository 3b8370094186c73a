// A chat with the model, through /v1/chat/completions.

let messages = [];
let answering = null;

async function* deltas(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (pending + chunk.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event.choices[0].delta;
    }
  }
}

function setAnswering(controller) {
  answering = controller;
  byId("stop").hidden = !controller;
  byId("send").hidden = byId("clear").disabled = !!controller;
  byId("turns").ariaBusy = !!controller;
}

async function ask(question) {
  const turns = byId("turns");
  const [reasoning, text] = [element("div"), element("div")];
  const folded = Object.assign(element("details", "", element("summary", "", "Reasoning"), reasoning), { hidden: true });
  const shown = element("div", "assistant", folded, text);
  turns.append(element("div", "user", question), shown);
  turns.scrollTop = turns.scrollHeight;

  const asked = [...messages, { role: "user", content: question }];
  const answer = { role: "assistant", content: "" };
  setAnswering(new AbortController());
  try {
    const body = JSON.stringify({ messages: asked, stream: true });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: answering.signal });
    for await (const delta of deltas(response)) {
      const isAtEnd = turns.scrollHeight - turns.scrollTop < turns.clientHeight + 40;
      reasoning.append(delta.reasoning_content ?? "");
      folded.hidden &&= !delta.reasoning_content;
      answer.content += delta.content ?? "";
      text.replaceChildren(...markdown(answer.content));
      if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") shown.append(element("p", "problem", error.message));
  }
  if (answer.content) messages = [...asked, answer];
  setAnswering(null);
  byId("question").focus();
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (answering) return;
  ask(byId("question").value);
  byId("question").value = "";
};

byId("question").onkeydown = (event) => {
  if (event.key === "Escape") answering?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
};

byId("stop").onclick = () => answering?.abort();

byId("clear").onclick = () => {
  messages = [];
  byId("turns").replaceChildren();
};

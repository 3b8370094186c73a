// Markdown as DOM nodes. No text is ever parsed as HTML.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const SPAN = /`([^`\n]+)`|\*\*([^*\n]+)\*\*|\*([^*\s][^*\n]*)\*|\[([^[\]\n]+)\]\((https?:\/\/[^\s)]+)\)/g;

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, code, strong, emphasis, label, href] = match;
    nodes.push(text.slice(end, match.index));
    if (code) nodes.push(element("code", "", code));
    if (strong) nodes.push(element("strong", "", ...spans(strong)));
    if (emphasis) nodes.push(element("em", "", emphasis));
    if (label) nodes.push(Object.assign(element("a", "", label), { href, rel: "noreferrer", target: "_blank" }));
    end = match.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

const listOf = (tag) => (lines) => element(tag, "", ...lines.map((line) => element("li", "", ...spans(line))));
const textIn = (tag) => (lines) => element(tag, "", ...spans(lines.join("\n")));

function table(lines) {
  const cells = (line) => line.replace(/\|\s*$/, "").split("|").map((cell) => element("td", "", ...spans(cell.trim())));
  const rows = lines.filter((line) => !/^[-:| ]+$/.test(line));
  return element("table", "", ...rows.map((line) => element("tr", "", ...cells(line))));
}

// Neighbouring lines that begin with the same mark make one block.
const BLOCKS = [
  { mark: /^\s*$/, make: () => "" },
  { mark: /^#{1,6} /, make: textIn("h4") },
  { mark: /^\s*[-*+] /, make: listOf("ul") },
  { mark: /^\s*\d+[.)] /, make: (lines, first) => Object.assign(listOf("ol")(lines), { start: parseInt(first) }) },
  { mark: /^> ?/, make: textIn("blockquote") },
  { mark: /^\|/, make: table },
  { mark: /^/, make: textIn("p") },
];

function prose(text) {
  const runs = [];
  for (const line of text.split("\n")) {
    const block = BLOCKS.find(({ mark }) => mark.test(line));
    if (runs.at(-1)?.block !== block) runs.push({ block, first: line, lines: [] });
    runs.at(-1).lines.push(line.replace(block.mark, ""));
  }
  return runs.map(({ block, lines, first }) => block.make(lines, first));
}

function markdown(text) {
  const isCode = (index) => index % 2 === 1;
  const parts = text.split(/^ *```.*\n?/m);
  return parts.flatMap((part, index) => (isCode(index) ? element("pre", "", element("code", "", part)) : prose(part)));
}

// The Markdown that models write, as DOM nodes. Text only ever becomes text nodes, and an image only a link.

const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const DEEPEST = 12;
// Spans are bounded, so that a long run of marks that never close costs linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]#|<>])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,999})\)/,
    /\*\*(?<strong>\S.{0,999}?)(?<!\s)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\p{L}\p{N}*_])(?<mark>[*_])(?<em>[^\s*_](?:\*\*|[^*\n]){0,300}?)(?<!\s)\k<mark>(?![\p{L}\p{N}*])/u,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// Leaves alone the blocks that have not changed, so that a selection survives while the reply grows.
export function showMarkdown(container, text) {
  const wanted = blocks(text.replaceAll("\r\n", "\n").split("\n"), 0);
  wanted.forEach((block, index) => {
    const shown = container.children[index];
    if (!shown) container.append(block);
    else if (!shown.isEqualNode(block)) shown.replaceWith(block);
  });
  while (container.children.length > wanted.length) container.lastChild.remove();
}

function blocks(lines, depth) {
  const nodes = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const atTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const atBlock = () => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(lines[at])) || atTable();

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !(each.trim().startsWith(match[2]) && /^[`~]+$/.test(each.trim())));
      at++;
      nodes.push(element("pre", [element("code", [code.map((each) => outdent(each, match[1].length)).join("\n")])]));
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${Math.min(match[1].length + 1, 6)}`, inline(match[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line) && depth < DEEPEST) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line)) && depth < DEEPEST) {
      const [marker, indent, number] = match;
      at++;
      const rest = takeWhile((each) => !each.trim() || each.search(/\S/) > indent.length);
      const content = [line.slice(marker.length), ...rest.map((each) => outdent(each, marker.length))];
      const tag = number ? "ol" : "ul";
      if (nodes.at(-1)?.localName !== tag) nodes.push(element(tag, [], number ? { start: Number(number) } : {}));
      nodes.at(-1).append(element("li", blocks(content, depth + 1)));
    } else if (atTable()) {
      at += 2;
      const body = takeWhile((each) => each.includes("|")).map((each) => tableRow(each, "td"));
      nodes.push(element("table", [tableRow(line, "th"), ...body]));
    } else {
      at++;
      nodes.push(element("p", inline([line, ...takeWhile((each) => each.trim() && !atBlock())].join("\n"))));
    }
  }
  return nodes;
}

function outdent(line, most) {
  return line.slice(Math.min(line.search(/[^ ]|$/), most));
}

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", cells.map((cell) => element(tag, inline(cell.trim()))));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, target, strong, del, em }) {
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  if (label) return element("a", inline(label), { href: target, title: target, target: "_blank", rel: "noreferrer" });
  return element(strong ? "strong" : del ? "del" : "em", inline(strong ?? del ?? em));
}

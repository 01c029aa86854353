// Making elements. What people and jobs wrote only ever becomes a text node or an attribute's value.

const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const SVG_TAGS = ["svg", "path", "rect", "title"];

function plain(text) {
  return String(text).replace(UNSEEN, (char) => {
    const code = char.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

// The page's policy forbids the attribute `style`, and allows the property.
function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

const nodesOf = (content) => content.flat(Infinity).filter((child) => child || child === 0)
  .map((child) => (child instanceof Node ? child : document.createTextNode(plain(child))));

// `kind` is a tag and its classes, as in "span.dim.small". A leading object holds attributes.
function el(kind, ...content) {
  const [tag, ...classes] = kind.split(".");
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS(part("svg").namespaceURI, tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value || value === 0) setAttribute(element, name, plain(value));
  }
  element.append(...nodesOf(content));
  return element;
}

const part = (id) => document.getElementById(id);

// Changes only what differs, so that a selection, the focus and a click in progress all survive.
// A child is known by its `id` or `data-key`, and else by its place among those of its tag.
function show(parent, ...content) {
  const [old, wanted] = [byKey([...parent.childNodes]), byKey(nodesOf(content))];
  for (const [key, child] of old) if (!wanted.has(key)) child.remove();
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const kept = old.get(key) ?? child;
    if (kept === next) next = next.nextSibling;
    else parent.insertBefore(kept, next);
    if (kept !== child && !kept.isEqualNode(child)) update(kept, child);
  }
}

function byKey(nodes) {
  const seen = new Map();
  return new Map(nodes.map((node) => {
    const name = `${node.nodeName} ${node.id || node.dataset?.key}`;
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return [`${name} ${seen.get(name)}`, node];
  }));
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return void (old.data = fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  if (!fresh.hasAttribute("data-fills-itself")) show(old, [...fresh.childNodes]);
}

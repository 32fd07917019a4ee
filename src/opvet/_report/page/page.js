// Search, filters and copying. The page reads as well without them, and they write no markup.
"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const search = document.getElementById("search");
const texts = new Map(all(".item").map((item) => [item, wordsOf(item).toLowerCase()]));

function wordsOf(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.data;
  if (node.nodeType !== Node.ELEMENT_NODE || node.matches(".unsearched, dt")) return "";
  return [...node.childNodes].map(wordsOf).join(" ");
}

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  const off = all(".chip input:not(:checked)").map((box) => box.value);
  for (const [item, text] of texts) {
    const tags = (item.dataset.tags || "").split(" ");
    item.hidden = tags.some((tag) => off.includes(tag)) || !words.every((word) => text.includes(word));
  }
  for (const notice of all(".nothing")) {
    notice.hidden = all(".item", notice.parentElement).some((item) => !item.hidden);
  }
}

function reveal(anchor) {
  const finding = document.getElementById(anchor.slice(1));
  if (!finding?.matches(".finding")) return;
  if (finding.hidden) {
    search.value = "";
    for (const box of all(".chip input")) box.checked = true;
    filter();
  }
  finding.open = true;
}

async function copy(button) {
  const text = button.previousElementSibling;
  let done = true;
  try {
    await navigator.clipboard.writeText(text.textContent);
  } catch {
    // A page served over plain HTTP has no clipboard of its own.
    getSelection().selectAllChildren(text);
    done = document.execCommand("copy");
  }
  button.textContent = done ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

for (const control of all("#controls, .copy")) control.hidden = false;
document.getElementById("controls").addEventListener("input", filter);
document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  reveal(target.closest("a[href^='#']")?.hash ?? "");
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("beforeprint", () => all(".finding").forEach((finding) => (finding.open = true)));
reveal(location.hash);
filter();

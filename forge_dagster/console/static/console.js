// Keys for what has data-key, and drafts that outlast another form. Every page also works without this script.

const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

// Keys. The key of a button with data-asks first leads to a field for a reason, and Enter there presses the button.

let asked = null;

function elementFor(key) {
  return document.querySelector(`[data-key="${CSS.escape(key.toLowerCase())}"]`);
}

// A reason that is nothing but keys, as after C and then R, is a change of mind. Returns what the last key stands for.
function correction() {
  const keys = [...(asked?.form.elements[asked.dataset.asks].value.trim() ?? "")].map(elementFor);
  return keys.length === 1 || keys.every((element) => element?.dataset.asks) ? keys.at(-1) : null;
}

function showArmed() {
  document.querySelector(".armed")?.classList.remove("armed");
  (correction() ?? asked)?.classList.add("armed");
}

function ask(button) {
  asked = button;
  showArmed();
  button?.form.elements[button.dataset.asks].focus();
}

function press(element) {
  if (element.matches("input")) element.focus();
  else element.click();
}

addEventListener("input", showArmed);
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.isComposing) return;
  const field = event.target.closest("input, select, textarea");
  if (event.key === "Escape") {
    if (correction()) asked.form.elements[asked.dataset.asks].value = "";
    ask(null);
    field?.blur();
  } else if (!field) {
    const target = elementFor(event.key);
    if (!target) return;
    event.preventDefault();
    if (target.dataset.asks) ask(target);
    else press(target);
  } else if (event.key === "Enter" && asked?.form === field.form) {
    event.preventDefault();
    const corrected = correction();
    if (corrected) field.value = "";
    press(corrected ?? asked);
  }
});

// Drafts. Sending one form loads the page anew, so what was typed into the others is kept for that one load.

const DRAFTS = "forge-drafts";
const decisionForms = [...document.querySelectorAll("form[method=post]")];

// A form is known by what it is about, which is in its hidden fields.
function identity(form) {
  const fields = [...form.querySelectorAll("[type=hidden]:not([name=back], [name=form_key])")];
  return JSON.stringify([form.getAttribute("action"), ...fields.map((field) => field.value)]);
}

function typedFields(form) {
  return [...form.querySelectorAll("input:not([type=hidden]), select")];
}

function saveDrafts(sent) {
  const drafts = decisionForms
    .filter((form) => form !== sent && form.dataset.touched)
    .map((form) => [identity(form), typedFields(form).map((field) => [field.value, field.checked])]);
  sessionStorage.setItem(DRAFTS, JSON.stringify(drafts));
}

function restoreDrafts() {
  const drafts = new Map(JSON.parse(sessionStorage.getItem(DRAFTS)));
  sessionStorage.removeItem(DRAFTS);
  for (const form of decisionForms.filter((each) => drafts.has(identity(each)))) {
    typedFields(form).forEach((field, number) => {
      const [value, checked] = drafts.get(identity(form))[number];
      if (field.type === "radio") field.checked = checked && field.value === value;
      else field.value = value;
    });
    form.dataset.touched = "true";
    form.closest("details")?.setAttribute("open", "");
  }
}

addEventListener("input", (event) => event.target.form && (event.target.form.dataset.touched = "true"));
addEventListener("submit", (event) => {
  if (!decisionForms.includes(event.target)) return;
  // A second press would be refused as a repeat, and hide that the first was recorded.
  if (event.target.dataset.sent) event.preventDefault();
  event.target.dataset.sent = "true";
  saveDrafts(event.target);
});
addEventListener("pageshow", () => decisionForms.forEach((form) => delete form.dataset.sent));
restoreDrafts();

// Where the history is wider than its frame, it starts at the time that the page shows.
const marker = document.querySelector(".timeline .marker");
if (marker) {
  const frame = marker.closest(".scroll");
  frame.scrollLeft = marker.getBoundingClientRect().right - frame.getBoundingClientRect().right + 40;
}

// Keys for what has data-key. Every page also works without this script.

const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

let armed = null;

function arm(button) {
  armed?.classList.remove("armed");
  armed = button;
  armed?.classList.add("armed");
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.isComposing) return;
  const field = event.target.closest("input, select, textarea");
  if (event.key === "Escape") {
    arm(null);
    field?.blur();
  } else if (field) {
    if (event.key === "Enter" && armed && armed.form === field.form) {
      event.preventDefault();
      armed.click();
    }
  } else {
    const target = document.querySelector(`[data-key="${CSS.escape(event.key.toLowerCase())}"]`);
    if (!target) return;
    event.preventDefault();
    if (target.dataset.asks) {
      arm(target);
      target.form.elements[target.dataset.asks].focus();
    } else if (target.matches("input")) {
      target.focus();
    } else {
      target.click();
    }
  }
});

// A second press would be refused as a repeat, and hide that the first was recorded.
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.dataset.sent) event.preventDefault();
  event.target.dataset.sent = "true";
});
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => delete form.dataset.sent));

const chosen = document.querySelector(".diagram .chosen");
if (chosen) {
  const canvas = chosen.closest(".canvas");
  const [inner, outer] = [chosen, canvas].map((element) => element.getBoundingClientRect());
  canvas.scrollLeft = inner.left - outer.left - (outer.width - inner.width) / 2;
}

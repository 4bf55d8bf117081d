const element = (id) => document.getElementById(id);
let writing;

async function write(signal) {
  const prompt = element("prompt").value;
  const [temperature, maxlength] = ["temperature", "maxlength"].map((id) => element(id).valueAsNumber);
  // fetch refuses an address that holds a password, as the page's own may.
  const address = new URL("generate", location.origin + location.pathname);
  const body = JSON.stringify({ prompt, temperature, maxlength });
  const response = await fetch(address, { method: "POST", body, signal });
  if (!response.ok) throw new Error((await response.json()).error.split(" or send ")[0]);
  element("echo").textContent = prompt;
  element("text").textContent = "";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    element("text").append(piece.value);
  }
}

function showBusy(isBusy) {
  element("write").disabled = isBusy;
  element("stop").disabled = !isBusy;
}

element("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  writing = new AbortController();
  element("error").textContent = "";
  showBusy(true);
  try {
    await write(writing.signal);
  } catch (error) {
    if (!writing.signal.aborted) element("error").textContent = error.message;
  }
  showBusy(false);
});
element("stop").addEventListener("click", () => writing.abort());

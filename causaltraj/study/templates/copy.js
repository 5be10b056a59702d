// The button beside the commands that make the report again.
document.getElementById("copy").addEventListener("click", async ({ target: button }) => {
  const commands = document.querySelector("#commands pre");
  try {
    await navigator.clipboard.writeText(commands.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served without HTTPS may not use the clipboard.
    getSelection().selectAllChildren(commands);
    button.textContent = "Selected: copy it with the keyboard";
  }
});

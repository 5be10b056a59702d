// The button beside each command.
for (const button of document.querySelectorAll(".commands button")) {
  button.addEventListener("click", async () => {
    const commands = button.previousElementSibling;
    try {
      await navigator.clipboard.writeText(commands.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is served without HTTPS may not use the clipboard.
      getSelection().selectAllChildren(commands);
      button.textContent = "Selected: copy it with the keyboard";
    }
  });
}

// The button beside each command.
for (const button of document.querySelectorAll(".commands button")) {
  const commands = button.previousElementSibling;
  // Each word is a block, so that no line ends inside a flag.
  const block = (word) => (/\S/.test(word) ? Object.assign(document.createElement("span"), { textContent: word }) : word);
  commands.replaceChildren(...commands.textContent.split(/(\s+)/).map(block));
  button.addEventListener("click", async () => {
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

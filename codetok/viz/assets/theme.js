// The page uses the system colour scheme until the theme button is pressed.
{
  const button = document.getElementById("theme");
  const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  const isDark = () =>
    root.style.colorScheme ? root.style.colorScheme === "dark" : darkSchemeQuery.matches;
  const updateButton = () => button.setAttribute("aria-pressed", isDark());

  button.addEventListener("click", () => {
    root.style.colorScheme = isDark() ? "light" : "dark";
    updateButton();
  });
  darkSchemeQuery.addEventListener("change", updateButton);
  updateButton();
}

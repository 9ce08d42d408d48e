import { readFileSync } from 'node:fs';

/** A page's code blocks. `file` is the path in a block's first line, if it has one. */
export function samplesOf(page, language = 'ts') {
  const blocks = readFileSync(page, 'utf8').matchAll(
    new RegExp(`^\`\`\`${language}\n([^]*?)^\`\`\``, 'gm'),
  );
  return [...blocks].map(([, code]) => ({ code, file: /^\/\/ (\S+\.ts)\n/.exec(code)?.[1] }));
}

/** The rules of the least ACL, as the manual gives them. */
export function leastAcl() {
  return samplesOf('docs/operating.md', 'text')[0].code.split('>secret')[1].trim();
}

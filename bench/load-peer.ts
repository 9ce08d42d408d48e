import { createRequire } from 'node:module';

/** The peers are installed apart, in `peers/`, so each caller states the types that it needs. */
export const loadPeer: (name: string) => unknown = createRequire(
  new URL('peers/package.json', import.meta.url),
);

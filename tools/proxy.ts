import { once } from 'node:events';
import { connect, createServer, type Server, type Socket } from 'node:net';
import { freePort } from './wait.js';

/** A TCP proxy on loopback that makes a network's faults. */
export class FaultProxy {
  /** Milliseconds that each reply is held back. */
  delay = 0;
  /** Requests arrive, but replies are thrown away. */
  dropReplies = false;
  /** New connections are closed at once. */
  refuse = false;
  /** Sees each chunk on its way to the server. */
  onRequest: ((chunk: Buffer) => void) | undefined;
  readonly #sockets = new Set<Socket>();
  readonly #server: Server;
  #held: (() => void)[] | undefined;

  private constructor(
    readonly port: number,
    target: number,
  ) {
    this.#server = createServer({ noDelay: true }, (client) => {
      if (this.refuse) return void client.destroy();
      const upstream = connect({ port: target, host: '127.0.0.1', noDelay: true });
      const replies: Buffer[] = [];
      const reply = (): void => this.#pass(() => client.write(replies.shift() as Buffer));
      let broken = false;
      client.on('data', (chunk: Buffer) => {
        this.onRequest?.(chunk);
        this.#pass(() => upstream.write(chunk));
      });
      upstream.on('data', (chunk: Buffer) => {
        // TCP never loses only the middle of a stream, so nothing follows a dropped reply.
        if ((broken ||= this.dropReplies)) return;
        replies.push(chunk);
        if (this.delay > 0) setTimeout(reply, this.delay);
        else reply();
      });
      for (const [socket, other] of [
        [client, upstream],
        [upstream, client],
      ] as const) {
        this.#sockets.add(socket);
        socket.on('error', () => {});
        socket.on('close', () => {
          this.#sockets.delete(socket);
          this.#pass(() => other.end());
        });
      }
    });
  }

  static async start(target: number): Promise<FaultProxy> {
    const proxy = new FaultProxy(await freePort(), target);
    await once(proxy.#server.listen(proxy.port, '127.0.0.1'), 'listening');
    return proxy;
  }

  get url(): string {
    return `redis://127.0.0.1:${this.port}`;
  }

  /** Holds all traffic back, with the connections left open, until `heal`. */
  partition(): void {
    this.#held ??= [];
  }

  cut(): void {
    for (const socket of this.#sockets) socket.destroy();
  }

  /** Cuts all connections and refuses new ones, until `heal`. */
  goDown(): void {
    this.refuse = true;
    this.cut();
  }

  heal(): void {
    const held = this.#held ?? [];
    this.#held = undefined;
    this.delay = 0;
    this.dropReplies = this.refuse = false;
    for (const deliver of held) deliver();
  }

  async stop(): Promise<void> {
    this.#server.close();
    this.cut();
    await once(this.#server, 'close');
  }

  #pass(deliver: () => void): void {
    if (this.#held) this.#held.push(deliver);
    else deliver();
  }
}

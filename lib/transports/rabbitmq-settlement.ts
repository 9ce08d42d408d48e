import type { EventEmitter } from 'node:events';

export interface Message {
  fields: { deliveryTag: number };
  properties: { messageId?: string };
}

export interface Channel extends EventEmitter {
  ack(message: Message, allUpTo?: boolean): void;
  nack(message: Message, allUpTo?: boolean, requeue?: boolean): void;
}

const openByChannel = new WeakMap<Channel, Set<Settlement>>();
const closedChannels = new WeakSet<Channel>();
const byMessage = new WeakMap<Message, Settlement>();

/** Watches for the ack or nack of one message. */
export class Settlement {
  open = true;
  readonly #outcome = Promise.withResolvers<boolean>();
  readonly #channel: Channel;
  readonly #message: Message;
  #byModule = false;
  #awaited = false;

  private constructor(channel: Channel, message: Message) {
    this.#channel = channel;
    this.#message = message;
    openByChannel.getOrInsertComputed(channel, Settlement.#observe).add(this);
  }

  static of(channel: Channel, message: Message): Settlement {
    return byMessage.getOrInsertComputed(message, () => new Settlement(channel, message));
  }

  /** To be called once the handler has returned: from then on, a closed channel counts as a nack. */
  acked(): Promise<boolean> {
    this.#awaited = true;
    if (closedChannels.has(this.#channel)) this.#close(false);
    return this.#outcome.promise;
  }

  ack(): void {
    if (this.open) this.#channel.ack(this.#message);
    this.#byModule = true;
  }

  nack(requeue: boolean): void {
    if (this.open) this.#channel.nack(this.#message, false, requeue);
    this.#byModule = true;
  }

  #close(acked: boolean): void {
    this.open = false;
    openByChannel.get(this.#channel)?.delete(this);
    this.#outcome.resolve(acked);
  }

  static #observe(channel: Channel): Set<Settlement> {
    const open = new Set<Settlement>();
    channel.once('close', () => {
      closedChannels.add(channel);
      for (const settlement of open) if (settlement.#awaited) settlement.#close(false);
    });
    for (const name of ['ack', 'nack', 'reject', 'ackAll', 'nackAll']) {
      const original = Reflect.get(channel, name) as (...args: unknown[]) => void;
      Reflect.set(channel, name, (...args: unknown[]) => {
        const [message, allUpTo] = args as [Message, boolean | undefined];
        const own = byMessage.get(message);
        // A second ack, say from the app's interceptor, would close the channel.
        if (own && own.#byModule) return;
        const acked = name.startsWith('ack');
        if (own) own.#close(acked);
        if (name.endsWith('All') || (allUpTo && name !== 'reject')) {
          const last = name.endsWith('All') ? Infinity : message.fields.deliveryTag;
          for (const other of open)
            if (other.#message.fields.deliveryTag <= last) other.#close(acked);
        }
        try {
          original.apply(channel, args);
        } catch (error) {
          // The channel is gone and the broker will redeliver. Throwing would make done work look failed.
          if (!own || (error as Error).name !== 'IllegalOperationError') throw error;
        }
      });
    }
    return open;
  }
}

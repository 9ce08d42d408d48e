import { randomUUID } from 'node:crypto';
import { ConflictException, Injectable } from '@nestjs/common';
import { LockService } from 'nestjs-redis-lock';
import { Database } from './database.js';

export const INITIAL_STOCK = 10;

export interface Order {
  orderId: string;
  left: number;
}

export interface Payment {
  messageId: string;
  account: string;
  cents: number;
}

/** Each change reads, then writes: wrong as soon as two run at once. */
@Injectable()
export class ShopService {
  constructor(
    private readonly database: Database,
    private readonly locks: LockService,
  ) {}

  stock(sku: string): Promise<number> {
    return this.database.read(`stock:${sku}`, INITIAL_STOCK);
  }

  balance(account: string): Promise<number> {
    return this.database.read(`balance:${account}`);
  }

  async sell(sku: string): Promise<Order> {
    const stock = await this.stock(sku);
    if (stock < 1) throw new ConflictException('Sold out');
    await this.database.write(`stock:${sku}`, stock - 1);
    return { orderId: randomUUID(), left: stock - 1 };
  }

  async credit({ account, cents }: Payment): Promise<void> {
    await this.database.write(`balance:${account}`, (await this.balance(account)) + cents);
  }

  /** The same key as the controller's `'stock:<0>'`, so it never overlaps a sale. */
  restock(sku: string, amount: number): Promise<number> {
    return this.locks.withLock(`stock:${sku}`, async () => {
      const stock = (await this.stock(sku)) + amount;
      await this.database.write(`stock:${sku}`, stock);
      return stock;
    });
  }
}

import { Body, Controller, Get, Param, ParseIntPipe, Post } from '@nestjs/common';
import { ProcessOnce, WithLock } from 'nestjs-redis-lock';
import { type Order, ShopService } from './shop.service.js';

@Controller()
export class ShopController {
  constructor(private readonly shop: ShopService) {}

  /** One order for each Idempotency-Key, and one sale of a product at a time. */
  @Post('products/:sku/orders')
  @ProcessOnce()
  @WithLock('stock:<0>')
  order(@Param('sku') sku: string): Promise<Order> {
    return this.shop.sell(sku);
  }

  @Post('products/:sku/deliveries')
  async restock(
    @Param('sku') sku: string,
    @Body('amount', ParseIntPipe) amount: number,
  ): Promise<{ stock: number }> {
    return { stock: await this.shop.restock(sku, amount) };
  }

  @Get('products/:sku')
  async product(@Param('sku') sku: string): Promise<{ stock: number }> {
    return { stock: await this.shop.stock(sku) };
  }

  @Get('accounts/:account')
  async account(@Param('account') account: string): Promise<{ cents: number }> {
    return { cents: await this.shop.balance(account) };
  }
}

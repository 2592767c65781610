/* Valve firmware for the Arduino Uno, Nano and Mega. docs/valves.md describes the protocol.
 *
 * The host sends edges ahead of time, and this board fires them on its own timer. Valves can be open only while the
 * board is running, and it runs only while intact frames arrive in sequence, each before the last one's deadline.
 */
#include <avr/interrupt.h>
#include <avr/io.h>
#include <avr/sleep.h>
#include <avr/wdt.h>
#include <stdbool.h>
#include <stdint.h>
#include <util/atomic.h>

#define VERSION 1 /* appending a field to the status keeps the version: an older host ignores it */
#define TICKS_PER_MS 250 /* 16 MHz / 64 */
#define MAX_LEASE_TICKS (80 * TICKS_PER_MS)
#define HEARTBEAT_TICKS (50 * TICKS_PER_MS)
#define MAX_FRAME_EDGES 32
#define QUEUE_SIZE 128 /* powers of two */
#define RX_SIZE 128

enum { END = 0xC0, ESC = 0xDB, ESCAPED_END = 0xDC, ESCAPED_ESC = 0xDD }; /* SLIP */
enum { STOP = 1, START, EDGES };                                         /* commands */
enum { ACTIVE_LOW = 0x01, ALARM = 0x02, SENSORS = 0x04 };                /* a command's flags */
enum { CONTACTS = 0x07, RESPONSE = 0x40, RUNNING = 0x80 };                 /* a status's flags */
enum { VALVE = 0x7F, ON = 0x80 };                                        /* an edge's action */
enum { IN, DIRECTION, OUT };                                             /* a port's registers */

#define CRC_START 0xFFFFFFFFUL
#define CRC_RESIDUE 0xDEBB20E3UL /* left by any intact frame, with its own CRC */

typedef struct { volatile uint8_t *port; uint8_t mask; } Pin;
typedef struct { uint16_t ticks; uint8_t action; } Edge;
typedef struct { uint8_t command, sequence, flags; uint32_t deadline; } Header;
typedef struct {
    uint8_t version, valve_count, sequence, flags;
    uint32_t ticks;
    uint16_t wheel_pulse_count, wheel_ticks;
    uint8_t open[4];
    uint16_t flow_pulse_count, pressure_adc;
} Status;

/* On every board, D2 is the wheel encoder, A0 to A2 the switches, A3 the alarm and A4 the pressure sensor.
 * No valve is on D13, which the bootloader toggles. */
#define PIN(port, bit) {&PIN##port, 1 << bit}
#if defined(__AVR_ATmega2560__)
static const Pin valves[] = { /* D22 to D53 */
    PIN(A, 0), PIN(A, 1), PIN(A, 2), PIN(A, 3), PIN(A, 4), PIN(A, 5), PIN(A, 6), PIN(A, 7),
    PIN(C, 7), PIN(C, 6), PIN(C, 5), PIN(C, 4), PIN(C, 3), PIN(C, 2), PIN(C, 1), PIN(C, 0),
    PIN(D, 7), PIN(G, 2), PIN(G, 1), PIN(G, 0), PIN(L, 7), PIN(L, 6), PIN(L, 5), PIN(L, 4),
    PIN(L, 3), PIN(L, 2), PIN(L, 1), PIN(L, 0), PIN(B, 3), PIN(B, 2), PIN(B, 1), PIN(B, 0)};
static const Pin contacts = {&PINF, CONTACTS}, alarm = PIN(F, 3), wheel = PIN(E, 4), flow = PIN(E, 5); /* D3 */
#define SHARED_VALVE_COUNT 0
#define FLOW_vect INT5_vect
#define ENABLE_FLOW_INTERRUPT() (EICRB |= 1 << ISC50, EIMSK |= 1 << INT5)
#define WHEEL_vect INT4_vect
#define RX_vect USART0_RX_vect
#define TX_vect USART0_UDRE_vect
#define COUNT_RISING_EDGES() (EICRB = 3 << ISC40, EIMSK = 1 << INT4)
#else
static const Pin valves[] = { /* D3 to D12, A4, A5 */
    PIN(D, 3), PIN(D, 4), PIN(D, 5), PIN(D, 6), PIN(D, 7), PIN(B, 0),
    PIN(B, 1), PIN(B, 2), PIN(B, 3), PIN(B, 4), PIN(C, 4), PIN(C, 5)};
static const Pin contacts = {&PINC, CONTACTS}, alarm = PIN(C, 3), wheel = PIN(D, 2), flow = PIN(C, 5); /* A5 */
#define SHARED_VALVE_COUNT 2 /* the last valves, whose pins the sensors take */
#define FLOW_vect PCINT1_vect
#define ENABLE_FLOW_INTERRUPT() (PCMSK1 = 1 << PCINT13, PCICR = 1 << PCIE1)
#define WHEEL_vect INT0_vect
#define RX_vect USART_RX_vect
#define TX_vect USART_UDRE_vect
#define COUNT_RISING_EDGES() (EICRA = 3 << ISC00, EIMSK = 1 << INT0)
#endif
#define VALVE_COUNT (sizeof valves / sizeof *valves)

static uint32_t now, deadline, last_status_ticks;
static bool running, outputs_enabled, active_low;
static uint8_t sequence, active_valve_count = VALVE_COUNT;
static Edge queue[QUEUE_SIZE]; /* ring buffer, sorted by time */
static uint8_t queue_head, queue_tail;

static volatile uint8_t rx[RX_SIZE], rx_head, rx_tail;
static volatile uint8_t tx[2 * (sizeof(Status) + 4) + 2], tx_next, tx_end;
static volatile uint16_t wheel_pulse_count, wheel_ticks, flow_pulse_count;

ISR(RX_vect) {
    uint8_t byte = UDR0;
    if ((uint8_t)(rx_tail - rx_head) < RX_SIZE) rx[rx_tail++ % RX_SIZE] = byte;
}

ISR(TX_vect) {
    UDR0 = tx[tx_next++];
    if (tx_next == tx_end) UCSR0B &= ~(1 << UDRIE0);
}

ISR(WHEEL_vect) {
    wheel_pulse_count++;
    wheel_ticks = TCNT1;
}

ISR(FLOW_vect) { /* on both edges, as the Uno's pin cannot select one */
    static bool was_high;
    bool is_high = flow.port[IN] & flow.mask;
    flow_pulse_count += is_high && !was_high;
    was_high = is_high;
}

EMPTY_INTERRUPT(TIMER1_COMPA_vect) /* only wakes the main loop */

/* Outputs */

static void write_pin(const Pin *pin, bool on) {
    /* Until the host has sent the polarity, the pins float and the resistors hold the valves closed. */
    if (!outputs_enabled) return;
    if (on != active_low) pin->port[OUT] |= pin->mask;
    else pin->port[OUT] &= ~pin->mask;
    pin->port[DIRECTION] |= pin->mask; /* after the level, so that the output never glitches */
}

static void stop_and_close_valves(void) {
    running = false;
    queue_head = queue_tail;
    for (uint8_t valve = 0; valve < active_valve_count; valve++) write_pin(&valves[valve], false);
}

/* A valve pin that a sensor takes becomes an input, with no pull-up. */
static void configure_sensors(bool enabled) {
    active_valve_count = VALVE_COUNT - (enabled ? SHARED_VALVE_COUNT : 0);
    for (uint8_t valve = active_valve_count; valve < VALVE_COUNT; valve++) {
        valves[valve].port[DIRECTION] &= ~valves[valve].mask;
        valves[valve].port[OUT] &= ~valves[valve].mask;
    }
    if (enabled) ENABLE_FLOW_INTERRUPT();
}

/* Called between all steps that take more than a few microseconds. */
static void fire_due_edges(void) {
    uint16_t timer;
    ATOMIC_BLOCK(ATOMIC_FORCEON) timer = TCNT1;
    now += (uint16_t)(timer - now);
    while (queue_head != queue_tail) {
        const Edge *edge = &queue[queue_head % QUEUE_SIZE];
        if ((int16_t)(edge->ticks - timer) > 0) break;
        write_pin(&valves[edge->action & VALVE], edge->action & ON);
        queue_head++;
    }
}

static bool enqueue_edge(Edge edge) {
    if ((edge.action & VALVE) >= active_valve_count || (uint8_t)(queue_tail - queue_head) == QUEUE_SIZE) return false;
    uint8_t index = queue_tail++;
    for (; index != queue_head; index--) {
        Edge previous = queue[(uint8_t)(index - 1) % QUEUE_SIZE];
        /* Edges of the same valve keep their arrival order, regardless of their times. */
        if ((int16_t)(edge.ticks - previous.ticks) >= 0 || !((edge.action ^ previous.action) & VALVE)) break;
        queue[index % QUEUE_SIZE] = previous;
    }
    queue[index % QUEUE_SIZE] = edge;
    return true;
}

/* Frames */

static uint32_t update_crc32(uint32_t crc, uint8_t byte) {
    crc ^= byte;
    for (uint8_t bit = 0; bit < 8; bit++) crc = crc & 1 ? (crc >> 1) ^ 0xEDB88320UL : crc >> 1;
    return crc;
}

static void write_escaped_byte(uint8_t byte) {
    if (byte == END || byte == ESC) {
        tx[tx_end++] = ESC;
        byte = byte == END ? ESCAPED_END : ESCAPED_ESC;
    }
    tx[tx_end++] = byte;
}

static void send_status(uint8_t flags, uint32_t ticks) {
    if (tx_next != tx_end) return; /* still transmitting; the next status supersedes this one */
    last_status_ticks = now;
    flags |= (running ? RUNNING : 0) | (~contacts.port[IN] & CONTACTS);
    Status status = {VERSION, VALVE_COUNT, sequence, flags, ticks, 0, 0, {0}, 0, ADC};
    ADCSRA |= 1 << ADSC; /* the conversion ends long before the next status */
    ATOMIC_BLOCK(ATOMIC_FORCEON) {
        status.wheel_pulse_count = wheel_pulse_count;
        status.wheel_ticks = wheel_ticks;
        status.flow_pulse_count = flow_pulse_count;
    }
    for (uint8_t valve = active_valve_count; outputs_enabled && valve--;) {
        bool high = valves[valve].port[IN] & valves[valve].mask;
        status.open[valve / 8] = status.open[valve / 8] << 1 | (high != active_low);
    }
    tx_next = tx_end = 0;
    tx[tx_end++] = END;
    uint32_t crc = CRC_START;
    for (uint8_t i = 0; i < sizeof status; i++) {
        uint8_t byte = ((uint8_t *)&status)[i];
        write_escaped_byte(byte);
        crc = update_crc32(crc, byte);
        fire_due_edges();
    }
    for (uint8_t i = 0; i < 4; i++, crc >>= 8) write_escaped_byte(~crc);
    tx[tx_end++] = END;
    UCSR0B |= 1 << UDRIE0;
}

static void execute_command(const Header *header, const Edge *edges, uint8_t edge_count) {
    uint32_t arrival_ticks = now;
    /* The deadline is on this board's clock, so a delayed frame, or one meant for another board, is rejected. */
    bool is_deadline_valid = header->deadline - now <= MAX_LEASE_TICKS;
    bool in_sequence = header->sequence == (uint8_t)(sequence + 1);
    sequence = header->sequence;
    deadline = header->deadline;
    if (header->command == START && is_deadline_valid) {
        active_low = header->flags & ACTIVE_LOW;
        outputs_enabled = true;
        configure_sensors(header->flags & SENSORS);
        stop_and_close_valves();
        running = true;
    } else if (header->command == EDGES && is_deadline_valid && in_sequence) {
        for (uint8_t i = 0; running && i < edge_count; i++) {
            if (!enqueue_edge(edges[i])) stop_and_close_valves();
            fire_due_edges();
        }
    } else if (running) {
        stop_and_close_valves();
    }
    write_pin(&alarm, header->flags & ALARM);
    send_status(RESPONSE, arrival_ticks);
}

static void receive_byte(uint8_t byte) {
    static uint8_t frame[sizeof(Header) + MAX_FRAME_EDGES * sizeof(Edge) + 4], length;
    static uint32_t crc = CRC_START;
    static bool escaped, too_long;
    if (byte == END) {
        int16_t edge_bytes = length - (int16_t)(sizeof(Header) + 4);
        if (!too_long && edge_bytes >= 0 && crc == CRC_RESIDUE)
            execute_command((Header *)frame, (Edge *)(frame + sizeof(Header)), (uint8_t)edge_bytes / sizeof(Edge));
        length = escaped = too_long = 0;
        crc = CRC_START;
    } else if (byte == ESC) {
        escaped = true;
    } else if (length == sizeof frame) {
        too_long = true;
    } else {
        if (escaped) byte = byte == ESCAPED_END ? END : byte == ESCAPED_ESC ? ESC : byte;
        escaped = false;
        frame[length++] = byte;
        crc = update_crc32(crc, byte);
    }
}

/* Sleeps until the next edge or received byte, for at most 1 ms. */
static void sleep_until_event(void) {
    uint16_t wake_ticks = now + TICKS_PER_MS;
    if (queue_head != queue_tail && (int16_t)(queue[queue_head % QUEUE_SIZE].ticks - wake_ticks) < 0)
        wake_ticks = queue[queue_head % QUEUE_SIZE].ticks;
    cli();
    OCR1A = wake_ticks;
    if (rx_head == rx_tail && (int16_t)(wake_ticks - TCNT1) > 2) {
        sei(); /* takes effect after the next instruction, so no wake-up is missed */
        sleep_cpu();
    }
    sei();
}

int main(void) {
    MCUSR = 0;
    wdt_enable(WDTO_30MS);
    contacts.port[OUT] |= contacts.mask; /* pull-ups */
    wheel.port[OUT] |= wheel.mask;
    COUNT_RISING_EDGES();
    ADMUX = 1 << REFS0 | 4; /* A4 against the 5 V supply */
    ADCSRA = 1 << ADEN | 7; /* 125 kHz */
    UCSR0A = 0;
    UBRR0 = 3; /* 250,000 baud, exactly */
    UCSR0B = 1 << RXEN0 | 1 << TXEN0 | 1 << RXCIE0;
    TCCR1A = 0;
    TCCR1B = 1 << CS11 | 1 << CS10;
    TIMSK1 = 1 << OCIE1A;
    sleep_enable();
    sei();
    for (;;) {
        wdt_reset();
        fire_due_edges();
        if (running && (int32_t)(now - deadline) > 0) {
            stop_and_close_valves();
            write_pin(&alarm, true); /* the host is unresponsive and cannot raise the alarm */
            send_status(0, now);
        } else if (now - last_status_ticks > HEARTBEAT_TICKS) {
            send_status(0, now);
        } else if (rx_head != rx_tail) {
            receive_byte(rx[rx_head % RX_SIZE]);
            rx_head++;
        } else {
            sleep_until_event();
        }
    }
}

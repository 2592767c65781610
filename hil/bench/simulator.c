/* Runs the valve firmware in simavr, paced to the monotonic clock, behind a pty.
 *
 *   simulator ELF MCU CLOCK_HZ LINK WHEEL_PIN FLOW_PIN CONTACT_PORT PIN...
 *
 * LINK becomes a symbolic link to the pty. Each change of a watched PIN (such as B4) prints `TIME INDEX LEVEL`, where
 * LEVEL is 0, 1 or z. Commands, one a line: reset, hang, unplug, plug, noise FRACTION, contacts MASK, wheel HZ,
 * pressure MILLIVOLTS, and flow INDEX HZ LEVEL: the flow meter's pulse rate that PIN number INDEX adds while at LEVEL.
 */
#define _GNU_SOURCE
#include <avr_adc.h>
#include <avr_extint.h>
#include <avr_ioport.h>
#include <avr_uart.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <sched.h>
#include <sim_avr.h>
#include <sim_elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_PINS 64
#define SLICE_NS 1000000

static avr_t *avr;
static double clock_hz, start_s, noise, wheel_hz, next_wheel_s, flow_pulses, flow_s;
static uint64_t cycles, target_cycles; /* since the start: simavr's own count may restart */
static const char *link_path;
static int master = -1, slave = -1, uart_full, contacts;
static uint8_t to_board[4096], to_host[4096];
static size_t to_board_next, to_board_end, to_host_end;
static avr_irq_t *uart_in, *wheel, *flow;
static avr_ioport_t *contact_port;
static struct { avr_ioport_t *port; uint8_t mask; char level, open_level; double flow_hz; } pins[MAX_PINS];
static int pin_count;

static double get_monotonic_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static double get_board_time_s(void) { return start_s + cycles / clock_hz; }

static avr_ioport_t *find_port(char name) {
    for (avr_io_t *io = avr->io_port; io; io = io->next)
        if (!strcmp(io->kind, "port") && ((avr_ioport_t *)io)->name == name) return (avr_ioport_t *)io;
    exit(2);
}

static uint8_t add_noise(uint8_t byte) { return drand48() < noise ? byte ^ 1 << lrand48() % 8 : byte; }

static void on_uart_output(avr_irq_t *, uint32_t byte, void *) {
    if (to_host_end < sizeof to_host) to_host[to_host_end++] = add_noise(byte);
}

static void on_uart_flow(avr_irq_t *, uint32_t value, void *full) {
    if (value) uart_full = full != NULL;
}

/* simavr would skip to its next timer; stop at the current time instead. */
static void on_sleep(avr_t *, avr_cycle_count_t length) {
    if (cycles + length > target_cycles) avr->cycle -= cycles + length - target_cycles;
}

static void on_log(avr_t *, const int, const char *, va_list) {}

static void integrate_flow(void) {
    for (int i = 0; i < pin_count; i++)
        if (pins[i].level == pins[i].open_level) flow_pulses += pins[i].flow_hz * (get_board_time_s() - flow_s);
    flow_s = get_board_time_s();
}

static void print_changes(void) {
    integrate_flow();
    for (int i = 0; i < pin_count; i++) {
        int driven = avr->data[pins[i].port->r_ddr] & pins[i].mask;
        char level = !driven ? 'z' : avr->data[pins[i].port->r_port] & pins[i].mask ? '1' : '0';
        if (level != pins[i].level) printf("%.6f %d %c\n", get_board_time_s(), i, pins[i].level = level);
    }
}

static void run_until(double until_s) {
    static uint8_t last_registers[0x10C - 0x20]; /* every port register lies in the two ranges compared below */
    target_cycles = (until_s - start_s) * clock_hz;
    while (cycles < target_cycles) {
        while (!uart_full && to_board_next < to_board_end) avr_raise_irq(uart_in, to_board[to_board_next++]);
        uint8_t *levels = &avr->data[contact_port->r_pin];
        *levels = (*levels & ~7) | (~contacts & 7);
        avr_cycle_count_t before = avr->cycle;
        if (avr_run(avr) == cpu_Crashed) exit(3);
        if (avr->cycle > before) cycles += avr->cycle - before;
        if (memcmp(last_registers, avr->data + 0x20, 24) || memcmp(last_registers + 0xEA, avr->data + 0x10A, 2)) {
            memcpy(last_registers, avr->data + 0x20, sizeof last_registers);
            print_changes();
        }
    }
}

/* The slave stays open, so that its pty number is not reused while a daemon has it locked. */
static void unplug(void) {
    unlink(link_path);
    close(master);
    master = slave = -1;
}

static void plug(void) {
    struct termios raw = {0};
    cfmakeraw(&raw);
    if (openpty(&master, &slave, NULL, &raw, NULL) || symlink(ttyname(slave), link_path)) exit(4);
    fcntl(master, F_SETFL, O_NONBLOCK);
}

static void hang(void) {
    uint8_t infinite_loop[] = {0xF8, 0x94, 0xFF, 0xCF}; /* cli; rjmp . */
    avr->pc = avr->flashend + 1 - 16;
    memcpy(avr->flash + avr->pc, infinite_loop, sizeof infinite_loop);
    avr->state = cpu_Running;
}

static void execute_command(const char *line) {
    int index, millivolts;
    double hz;
    char level;
    if (!strcmp(line, "reset\n")) avr_reset(avr), uart_full = 0;
    else if (!strcmp(line, "hang\n")) hang();
    else if (!strcmp(line, "unplug\n")) unplug();
    else if (!strcmp(line, "plug\n")) plug();
    else if (sscanf(line, "wheel %lf", &wheel_hz) == 1) next_wheel_s = get_board_time_s();
    else if (sscanf(line, "flow %d %lf %c", &index, &hz, &level) == 3)
        pins[index].flow_hz = hz, pins[index].open_level = level;
    else if (sscanf(line, "pressure %d", &millivolts) == 1)
        avr_raise_irq(avr_io_getirq(avr, AVR_IOCTL_ADC_GETIRQ, ADC_IRQ_ADC4), millivolts);
    else if (sscanf(line, "noise %lf", &noise) != 1 && sscanf(line, "contacts %d", &contacts) != 1) exit(2);
}

static avr_irq_t *get_uart_irq(int index) { return avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), index); }

int main(int argc, char **argv) {
    static elf_firmware_t firmware;
    avr_global_logger_set(on_log);
    if (argc < 8 || argc > 8 + MAX_PINS || elf_read_firmware(argv[1], &firmware)) return 2;
    avr = avr_make_mcu_by_name(argv[2]);
    avr_init(avr);
    firmware.frequency = 16000000;
    avr_load_firmware(avr, &firmware);
    avr->vcc = avr->avcc = 5000;
    avr->sleep = on_sleep;
    /* simavr polls a low interrupt pin on every cycle, even if that interrupt is masked. The Uno's first valve is on
     * INT1, so the simulation would fall behind real time. The firmware uses no level-triggered interrupt. */
    for (int i = 0; i < EXTINT_COUNT; i++) avr_extint_set_strict_lvl_trig(avr, i, 0);
    clock_hz = atof(argv[3]);
    link_path = argv[4];
    wheel = avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ(argv[5][0]), argv[5][1] - '0');
    flow = avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ(argv[6][0]), argv[6][1] - '0');
    contact_port = find_port(argv[7][0]);
    for (char **name = argv + 8; *name; name++, pin_count++) {
        pins[pin_count].port = find_port((*name)[0]);
        pins[pin_count].mask = 1 << ((*name)[1] - '0');
    }
    uint32_t no_flags = 0;
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &no_flags);
    uart_in = get_uart_irq(UART_IRQ_INPUT);
    avr_irq_register_notify(get_uart_irq(UART_IRQ_OUTPUT), on_uart_output, NULL);
    avr_irq_register_notify(get_uart_irq(UART_IRQ_OUT_XON), on_uart_flow, NULL);
    avr_irq_register_notify(get_uart_irq(UART_IRQ_OUT_XOFF), on_uart_flow, &uart_full);

    /* A real board has a processor of its own. */
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 90});
    setvbuf(stdin, NULL, _IONBF, 0);
    plug();
    start_s = get_monotonic_s();
    print_changes();
    for (;;) {
        fflush(stdout);
        int drained = to_board_next == to_board_end;
        struct pollfd ready[] = {{STDIN_FILENO, POLLIN, 0}, {drained ? master : -1, POLLIN, 0}};
        ppoll(ready, 2, &(struct timespec){0, SLICE_NS}, NULL);
        ssize_t count = drained ? read(master, to_board, sizeof to_board) : 0;
        /* Catch up first, so that the board never sees a byte before it was sent. */
        double now_s = get_monotonic_s();
        for (; wheel_hz && next_wheel_s < now_s; next_wheel_s += 1 / wheel_hz) {
            run_until(next_wheel_s);
            avr_raise_irq(wheel, 0);
            avr_raise_irq(wheel, 1);
        }
        run_until(now_s);
        integrate_flow();
        if (flow_pulses >= 0.5) flow_pulses -= 0.5, avr_raise_irq(flow, !flow->value); /* up to 500 Hz */
        if (count > 0) to_board_next = 0, to_board_end = count;
        for (ssize_t i = 0; i < count; i++) to_board[i] = add_noise(to_board[i]);
        if (to_host_end && write(master, to_host, to_host_end) < 0) { /* the port has no reader */ }
        to_host_end = 0;
        char line[64];
        if (!ready[0].revents) continue;
        if (!fgets(line, sizeof line, stdin)) return unplug(), 0;
        execute_command(line);
    }
}

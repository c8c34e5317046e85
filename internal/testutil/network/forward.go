package network

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// With segmentation offload, a packet has up to 64 KiB after its virtio header.
	packetSize = 68 << 10
	// maxPackets bounds the packets under way in one direction. Further ones wait in the device's queue.
	maxPackets = 4096
	// burst is how many packets are read before the forwarder looks for those that are due.
	burst = 4
)

type packet struct {
	bytes []byte
	due   time.Time
}

// direction carries the packets from one device to the other.
type direction struct {
	from, to int
	// queue has the packets under way, oldest first.
	queue []packet
	// free has the spare buffers. The one freed last is used first, since it is likeliest to be in the CPU's cache.
	free [][]byte
}

// openTUN creates a device that takes and gives whole TCP segments of up to 64 KiB, with no checksums. A packet of 1,500
// bytes at a time would cost far more CPU time than the programs that are measured.
func openTUN(name string) (fd int, err error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return 0, err
	}
	fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open /dev/net/tun: %w", err)
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return 0, fmt.Errorf("create the device %s: %w", name, err)
	}
	return fd, unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4)
}

// forward is the process of a [DelayLine]. Each line of its input is a new delay for each direction, in nanoseconds.
// It returns only with an error.
func forward() error {
	near, err := openTUN(nearDevice)
	if err != nil {
		return err
	}
	far, err := openTUN(farDevice)
	if err != nil {
		return err
	}
	var delay atomic.Int64
	go func() {
		for next := int64(0); ; fmt.Println("set") {
			if _, err := fmt.Scanln(&next); err != nil {
				os.Exit(0) // the test has ended
			}
			delay.Store(next)
		}
	}()
	// A network does not wait for a core. A real-time thread takes one at once, and its timers have no slack.
	runtime.LockOSThread()
	realTime := unix.SchedAttr{Policy: unix.SCHED_FIFO, Priority: 1, Flags: unix.SCHED_FLAG_RESET_ON_FORK}
	if err := unix.SchedSetAttr(0, &realTime, 0); err != nil {
		return fmt.Errorf("take real-time priority: %w", err)
	}
	fmt.Println("ready")
	directions := [2]direction{{from: near, to: far}, {from: far, to: near}}
	for {
		readable, err := await(&directions)
		if err != nil {
			return err
		}
		for i := range directions {
			if readable[i] {
				err = errors.Join(err, directions[i].receive(time.Duration(delay.Load())))
			}
			err = errors.Join(err, directions[i].deliver())
		}
		if err != nil {
			return err
		}
	}
}

// await waits until a packet arrives or is due, and returns which directions have packets to read.
func await(directions *[2]direction) (readable [2]bool, err error) {
	var polled [2]unix.PollFd
	wait := time.Second
	for i, d := range directions {
		polled[i] = unix.PollFd{Fd: int32(d.from), Events: unix.POLLIN}
		if len(d.queue) == maxPackets {
			polled[i].Fd = -1
		}
		if len(d.queue) > 0 {
			wait = min(wait, max(time.Until(d.queue[0].due), 0))
		}
	}
	// Go's timers are precise only to a millisecond. The call is raw, since after an ordinary one the runtime would wake
	// another thread for each packet.
	timeout := unix.NsecToTimespec(int64(wait))
	_, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&polled)), 2, uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	if errno != 0 && errno != unix.EINTR {
		return readable, fmt.Errorf("wait for packets: %w", errno)
	}
	return [2]bool{polled[0].Revents&unix.POLLIN != 0, polled[1].Revents&unix.POLLIN != 0}, nil
}

func (d *direction) receive(delay time.Duration) error {
	for range min(burst, maxPackets-len(d.queue)) {
		if len(d.free) == 0 {
			d.free = append(d.free, make([]byte, packetSize))
		}
		buffer := d.free[len(d.free)-1]
		n, err := unix.Read(d.from, buffer)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read a packet: %w", err)
		}
		d.free = d.free[:len(d.free)-1]
		d.queue = append(d.queue, packet{buffer[:n], time.Now().Add(delay)})
	}
	return nil
}

func (d *direction) deliver() error {
	for len(d.queue) > 0 && time.Until(d.queue[0].due) <= 0 {
		// A device that is not up yet refuses packets with EIO.
		if _, err := unix.Write(d.to, d.queue[0].bytes); err != nil && !errors.Is(err, unix.EIO) {
			return fmt.Errorf("write a packet: %w", err)
		}
		d.free = append(d.free, d.queue[0].bytes[:packetSize])
		d.queue = d.queue[1:]
	}
	return nil
}

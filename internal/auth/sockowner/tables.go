package sockowner

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
)

// tableReads is the number of attempts. A table that changes while it is being read may skip a row.
const tableReads = 3

// fromTables searches the kernel's lists of all TCP sockets. It answers only if all matches have the same user.
func fromTables(q query) (uint32, error) {
	for range tableReads {
		var users []uint32
		for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
			text, _ := os.ReadFile(table) // A kernel without IPv6 lacks the second.
			for line := range strings.Lines(string(text)) {
				s := parseRow(line)
				if q.answeredBy(s) {
					users = append(users, s.user)
				}
			}
		}
		// An IPv4 and an IPv6 listener can share a port, and the tables do not say which of them took a connection.
		users = slices.Compact(users)
		if len(users) == 1 {
			return users[0], nil
		}
	}
	return 0, ErrUnknown
}

// parseRow parses one line of a table. For a heading or a malformed line it returns a socket that is not open.
func parseRow(line string) socket {
	var localIP, remoteIP []byte
	var localPort, remotePort uint16
	var user uint32
	var inode, other string
	// The columns are: number, local and remote address, state, queues, timer, retransmits, user, timeout and inode.
	_, err := fmt.Sscanf(line, "%s %x:%x %x:%x %s %s %s %s %d %s %s",
		&other, &localIP, &localPort, &remoteIP, &remotePort, &other, &other, &other, &other, &user, &other, &inode)
	if err != nil || len(localIP)%4 != 0 || len(remoteIP)%4 != 0 {
		return socket{}
	}
	return socket{tableAddress(localIP, localPort), tableAddress(remoteIP, remotePort), user, inode != "0"}
}

// tableAddress converts an address from a table, which prints it as 32-bit words in the host's byte order.
func tableAddress(raw []byte, port uint16) netip.AddrPort {
	for word := range slices.Chunk(raw, 4) {
		binary.NativeEndian.PutUint32(word, binary.BigEndian.Uint32(word))
	}
	ip, _ := netip.AddrFromSlice(raw)
	return addrPort(ip, port)
}

package sockowner

import (
	"encoding/binary"
	"encoding/hex"
	"net/netip"
	"os"
	"slices"
	"strconv"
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
	const local, remote, user, inode = 1, 2, 7, 9
	row := strings.Fields(line)
	if len(row) <= inode {
		return socket{}
	}
	id, err := strconv.ParseUint(row[user], 10, 32)
	if err != nil {
		return socket{}
	}
	return socket{parseAddress(row[local]), parseAddress(row[remote]), uint32(id), row[inode] != "0"}
}

// parseAddress parses the kernel's ADDRESS:PORT in hexadecimal. The address is 32-bit words in the host's byte order.
func parseAddress(text string) netip.AddrPort {
	ipText, portText, _ := strings.Cut(text, ":")
	raw, err := hex.DecodeString(ipText)
	if err != nil || len(raw)%4 != 0 {
		return netip.AddrPort{}
	}
	port, err := strconv.ParseUint(portText, 16, 16)
	if err != nil {
		return netip.AddrPort{}
	}
	for word := range slices.Chunk(raw, 4) {
		binary.NativeEndian.PutUint32(word, binary.BigEndian.Uint32(word))
	}
	ip, _ := netip.AddrFromSlice(raw)
	return addrPort(ip, uint16(port))
}

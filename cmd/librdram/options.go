package main

// #include <stdlib.h>
import "C"

import (
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
)

// getenv sees what the program has set since it started, which Go's own copy of the environment lacks.
func getenv(name string) string {
	variable := C.CString(name)
	defer C.free(unsafe.Pointer(variable))
	return C.GoString(C.getenv(variable))
}

func parseOptions(next **C.char) (opts []client.Option, c auth.Credentials, err error) {
	texts := map[string]*string{"token": &c.Token, "token_file": &c.TokenFile, "tls_ca": &c.CAFile, "client_cert": &c.CertFile, "client_key": &c.KeyFile}
	gaudiOrder, hostMemory := true, false
	switches := map[string]*bool{"require_encryption": &c.RequireEncryption, "plain_token": &c.PlainToken, "gaudi_order": &gaudiOrder, "host_memory": &hostMemory}
	for number := 1; next != nil && *next != nil; next, number = (**C.char)(unsafe.Add(unsafe.Pointer(next), unsafe.Sizeof(*next))), number+1 {
		name, value, hasValue := strings.Cut(C.GoString(*next), "=")
		switch name = strings.TrimSpace(name); {
		case !hasValue: // it may be a token
			return nil, c, invalid("option %d is not NAME=VALUE", number)
		case name == "transport":
			opts = append(opts, client.WithTransport(value))
		case name == "devices":
			opts = append(opts, client.WithDevices(parse.List(value)...))
		case name == "ucx_transports":
			opts = append(opts, client.WithUCXTransports(parse.List(value)...))
		case name == "ucx_workers":
			count, err := strconv.Atoi(strings.TrimSpace(value))
			if err != nil || count < 1 {
				return nil, c, invalid("option ucx_workers: %q is not a whole number above 0", value)
			}
			opts = append(opts, client.WithUCXWorkers(count))
		case texts[name] != nil:
			*texts[name] = value
		case switches[name] != nil:
			if *switches[name], err = parse.Switch(value); err != nil {
				return nil, c, invalid("option %s: %v", name, err)
			}
		default:
			return nil, c, invalid("option %q is not transport, devices or another that rdram.h names", name)
		}
	}
	if !gaudiOrder {
		opts = append(opts, client.WithoutGaudiOrder())
	}
	if hostMemory {
		opts = append(opts, client.WithHostMemory())
	}
	return opts, c, nil
}

var logOnce sync.Once

func setUpLog() {
	if strings.EqualFold(strings.TrimSpace(getenv("RDRAM_LOG_LEVEL")), "debug") {
		slog.SetLogLoggerLevel(slog.LevelDebug)
	}
}

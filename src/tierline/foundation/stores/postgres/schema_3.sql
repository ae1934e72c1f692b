-- The signal mailbox. A change takes its locks in this order: addresses, signals, the tenant's totals, ready addresses.
-- The functions forbid sequential scans, since a plan that was made for an empty table is kept as the table grows.

-- `payload` is NULL once it is delivered, and `waiter` is the number of a waiter at the same address.
-- `request` tells the repeat of a call whose reply was lost from another sender's signal of the same id.
CREATE TABLE tierline.signals (
    number bigint GENERATED ALWAYS AS IDENTITY, expires timestamptz NOT NULL, waiter bigint, request uuid NOT NULL,
    address bytea NOT NULL, id bytea NOT NULL, tenant bytea NOT NULL, actor bytea NOT NULL, payload bytea,
    PRIMARY KEY (address, id));
ALTER TABLE tierline.signals ALTER payload SET STATISTICS 0;
CREATE UNIQUE INDEX assigned_signals ON tierline.signals (address, waiter) WHERE waiter NOTNULL;
CREATE INDEX unassigned_signals_by_expiry ON tierline.signals (expires) WHERE waiter ISNULL;
CREATE INDEX free_signals_by_age ON tierline.signals (address, number) WHERE waiter ISNULL AND payload NOTNULL;
CREATE INDEX free_signals_by_tenant ON tierline.signals (tenant, expires) WHERE waiter ISNULL AND payload NOTNULL;
CREATE INDEX free_signals_by_expiry ON tierline.signals (address, expires) WHERE waiter ISNULL AND payload NOTNULL;

-- `key` is a digest of the address and the waiter, whose path may be too long for an index.
CREATE TABLE tierline.signal_waiters (
    number bigint GENERATED ALWAYS AS IDENTITY, key bytea PRIMARY KEY, address bytea NOT NULL,
    session bytea NOT NULL, nonce bytea NOT NULL, path bytea NOT NULL);
CREATE INDEX signal_waiters_by_age ON tierline.signal_waiters (address, number);
CREATE INDEX signal_waiters_by_session ON tierline.signal_waiters (session);

-- The addresses that have something to deliver until a time. A poll reads only this table.
CREATE TABLE tierline.ready_addresses (
    number bigint GENERATED ALWAYS AS IDENTITY UNIQUE, until timestamptz NOT NULL, address bytea PRIMARY KEY);

-- Of each tenant's undelivered signals.
CREATE TABLE tierline.signal_totals (signals bigint NOT NULL, bytes bigint NOT NULL, tenant bytea PRIMARY KEY);

CREATE FUNCTION tierline.lock_address(_address bytea) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext('tierline.signals'), hashtext(encode(_address, 'hex')))
$$;

CREATE FUNCTION tierline.refresh_address(_address bytea) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _until timestamptz;
BEGIN
    IF EXISTS (SELECT FROM tierline.signals WHERE address = _address AND waiter NOTNULL) THEN
        _until := 'infinity';
    ELSIF EXISTS (SELECT FROM tierline.signal_waiters WHERE address = _address) THEN
        -- As a range, the address needs an index that begins with it. One by expiry alone would read every address.
        SELECT expires INTO _until FROM tierline.signals
        WHERE address BETWEEN _address AND _address AND waiter ISNULL AND payload NOTNULL
        ORDER BY address DESC, expires DESC LIMIT 1;
    END IF;
    IF _until ISNULL THEN
        DELETE FROM tierline.ready_addresses WHERE address = _address;
    ELSE
        INSERT INTO tierline.ready_addresses (address, until) VALUES (_address, _until)
        ON CONFLICT (address) DO UPDATE SET until = _until;
    END IF;
END $$;

-- Takes undelivered signals off their tenant's totals.
CREATE FUNCTION tierline.subtract_signals(_tenant bytea, _signals bigint, _bytes bigint) RETURNS void
LANGUAGE sql AS $$
    UPDATE tierline.signal_totals SET signals = signals - _signals, bytes = bytes - _bytes
    WHERE tenant = _tenant AND _signals > 0
$$;

-- Returns whether it was added, or NULL if the tenant has no room for it. The waiter is NULL except in a copy.
CREATE FUNCTION tierline.add_signal(
    _request uuid, _address bytea, _id bytea, _tenant bytea, _actor bytea, _payload bytea, _expires timestamptz,
    _key bytea, _session bytea, _nonce bytea, _path bytea, _now timestamptz, _most_signals bigint, _most_bytes bigint
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _old record;
    _totals tierline.signal_totals;
    _waiter bigint;
BEGIN
    PERFORM tierline.lock_address(_address);
    SELECT request, expires, waiter, tenant, octet_length(payload) AS size INTO _old FROM tierline.signals
    WHERE address = _address AND id = _id FOR UPDATE;
    IF FOUND THEN
        IF _old.request = _request OR _old.waiter NOTNULL OR _old.expires > _now THEN
            RETURN _old.request = _request;
        END IF;
        DELETE FROM tierline.signals WHERE address = _address AND id = _id;
        PERFORM tierline.subtract_signals(_old.tenant, 1, _old.size) WHERE _old.size NOTNULL;
    END IF;
    IF _payload NOTNULL THEN
        INSERT INTO tierline.signal_totals VALUES (0, 0, _tenant) ON CONFLICT DO NOTHING;
        SELECT * INTO _totals FROM tierline.signal_totals WHERE tenant = _tenant FOR UPDATE;
        IF _totals.signals >= _most_signals OR _totals.bytes + octet_length(_payload) > _most_bytes THEN
            WITH removed AS (
                DELETE FROM tierline.signals WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM tierline.signals
                    WHERE tenant = _tenant AND waiter ISNULL AND payload NOTNULL AND expires <= _now
                    FOR UPDATE SKIP LOCKED))
                RETURNING octet_length(payload) AS size)
            SELECT count(*) AS signals, sum(size) AS size INTO _old FROM removed;
            PERFORM tierline.subtract_signals(_tenant, _old.signals, _old.size);
        END IF;
        UPDATE tierline.signal_totals SET signals = signals + 1, bytes = bytes + octet_length(_payload)
        WHERE tenant = _tenant AND signals < _most_signals AND bytes + octet_length(_payload) <= _most_bytes;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
        IF _key NOTNULL THEN
            PERFORM tierline.add_waiter(_address, _key, _session, _nonce, _path);
            SELECT number INTO _waiter FROM tierline.signal_waiters WHERE key = _key AND NOT EXISTS (
                SELECT FROM tierline.signals WHERE address = _address AND waiter = signal_waiters.number);
        END IF;
    END IF;
    INSERT INTO tierline.signals (request, address, id, tenant, actor, payload, expires, waiter)
    VALUES (_request, _address, _id, _tenant, _actor, _payload, _expires, _waiter);
    PERFORM tierline.refresh_address(_address);
    RETURN true;
END $$;

CREATE FUNCTION tierline.add_waiter(_address bytea, _key bytea, _session bytea, _nonce bytea, _path bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.lock_address(_address);
    INSERT INTO tierline.signal_waiters (key, address, session, nonce, path)
    VALUES (_key, _address, _session, _nonce, _path) ON CONFLICT DO NOTHING;
    PERFORM tierline.refresh_address(_address);
END $$;

CREATE FUNCTION tierline.remove_waiter(_address bytea, _key bytea) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _waiter bigint;
BEGIN
    PERFORM tierline.lock_address(_address);
    DELETE FROM tierline.signal_waiters WHERE key = _key RETURNING number INTO _waiter;
    UPDATE tierline.signals SET waiter = NULL WHERE address = _address AND waiter = _waiter;
    PERFORM tierline.refresh_address(_address);
END $$;

-- Returns the address's assigned signals, each with its waiter.
CREATE FUNCTION tierline.assign_signals(_address bytea, _now timestamptz) RETURNS TABLE (
    _id bytea, _tenant bytea, _actor bytea, _payload bytea, _expires timestamptz,
    _session bytea, _nonce bytea, _path bytea
) LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _waiter bigint := 0;
    _signal bigint := 0;
    _row tid;
BEGIN
    PERFORM tierline.lock_address(_address);
    LOOP
        SELECT number INTO _waiter FROM tierline.signal_waiters WHERE address = _address AND number > _waiter
        ORDER BY number LIMIT 1;
        EXIT WHEN NOT FOUND;
        CONTINUE WHEN EXISTS (SELECT FROM tierline.signals WHERE address = _address AND waiter = _waiter);
        SELECT number, ctid INTO _signal, _row FROM tierline.signals
        WHERE address = _address AND number > _signal AND waiter ISNULL AND payload NOTNULL AND expires > _now
        ORDER BY number LIMIT 1 FOR UPDATE;
        EXIT WHEN NOT FOUND;
        UPDATE tierline.signals SET waiter = _waiter WHERE ctid = _row;
    END LOOP;
    DELETE FROM tierline.ready_addresses WHERE address = _address;
    RETURN QUERY
        SELECT id, tenant, actor, payload, expires, session, nonce, path FROM tierline.signals, LATERAL (
            SELECT * FROM tierline.signal_waiters WHERE address = _address AND number = waiter LIMIT 1) its_waiter
        WHERE signals.address = _address AND waiter NOTNULL ORDER BY signals.number;
    IF FOUND THEN  -- It goes to the end of the queue.
        INSERT INTO tierline.ready_addresses (address, until) VALUES (_address, 'infinity');
    END IF;
END $$;

CREATE FUNCTION tierline.mark_delivered(_address bytea, _id bytea) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _old record;
BEGIN
    PERFORM tierline.lock_address(_address);
    SELECT tenant, octet_length(payload) AS size INTO _old FROM tierline.signals
    WHERE address = _address AND id = _id FOR UPDATE;
    IF _old.size NOTNULL THEN
        UPDATE tierline.signals SET payload = NULL, waiter = NULL WHERE address = _address AND id = _id;
        PERFORM tierline.subtract_signals(_old.tenant, 1, _old.size);
        PERFORM tierline.refresh_address(_address);
    END IF;
END $$;

CREATE FUNCTION tierline.remove_signal(_address bytea, _id bytea) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _old record;
BEGIN
    PERFORM tierline.lock_address(_address);
    DELETE FROM tierline.signals WHERE address = _address AND id = _id AND payload NOTNULL
    RETURNING tenant, octet_length(payload) AS size INTO _old;
    IF FOUND THEN
        PERFORM tierline.subtract_signals(_old.tenant, 1, _old.size);
        PERFORM tierline.refresh_address(_address);
    END IF;
END $$;

-- Removes one batch. Callers take turns, since each changes the totals of several tenants.
CREATE FUNCTION tierline.remove_expired_signals(
    _now timestamptz, _most integer, OUT _removed bigint, OUT _undelivered bigint
) LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _of record;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('tierline.expired_signals'), 0);
    _removed := 0;
    _undelivered := 0;
    FOR _of IN
        WITH removed AS (
            DELETE FROM tierline.signals WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM tierline.signals WHERE waiter ISNULL AND expires <= _now
                LIMIT _most FOR UPDATE SKIP LOCKED))
            RETURNING tenant, octet_length(payload) AS size)
        SELECT tenant, count(*) AS removed, count(size) AS signals, sum(size) AS size FROM removed GROUP BY tenant
    LOOP
        PERFORM tierline.subtract_signals(_of.tenant, _of.signals, _of.size);
        _removed := _removed + _of.removed;
        _undelivered := _undelivered + _of.signals;
    END LOOP;
    IF _removed < _most THEN
        DELETE FROM tierline.ready_addresses WHERE address = ANY (ARRAY(
            SELECT address FROM tierline.ready_addresses WHERE until <= _now FOR UPDATE SKIP LOCKED));
    END IF;
END $$;

-- Removes a session's waiters, and marks the signals that are assigned to them as delivered.
CREATE FUNCTION tierline.forget_waiters(_session bytea) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _waiter record;
BEGIN
    PERFORM tierline.lock_address(address) FROM (
        SELECT DISTINCT address FROM tierline.signal_waiters WHERE session = _session ORDER BY address) addresses;
    FOR _waiter IN DELETE FROM tierline.signal_waiters WHERE session = _session RETURNING address, number LOOP
        PERFORM tierline.mark_delivered(address, id) FROM tierline.signals
        WHERE address = _waiter.address AND waiter = _waiter.number;
        PERFORM tierline.refresh_address(_waiter.address);
    END LOOP;
END $$;

-- Erasing and removing keep their names, so that a process of schema 2 that is still connected clears the mailbox too.
ALTER FUNCTION tierline.remove RENAME TO remove_records;
CREATE FUNCTION tierline.remove(_name bytea, _epoch bigint, _claim uuid, _again boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT tierline.remove_records(_name, _epoch, _claim, _again) THEN
        RETURN false;
    END IF;
    PERFORM tierline.forget_waiters(_name);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION tierline.append_for_tenant(
    _name bytea, _epoch bigint, _claim uuid, _erase boolean, _taken bigint[],
    _seq bigint[], _type text[], _version integer[], _at bigint[], _path bytea[], _actor bytea[],
    _payload bytea[], _salt bytea[], _hash bytea[],
    _agent bytea, _goal bytea, _status text, _updated timestamptz, _owner bytea, _questions integer, _due timestamptz,
    _tenant bytea
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _outcome text := tierline.append_records(
        _name, _epoch, _claim, _erase, _taken, _seq, _type, _version, _at, _path, _actor, _payload, _salt, _hash,
        _agent, _goal, _status, _updated, _owner, _questions, _due);
BEGIN
    IF _outcome = 'stored' AND _updated NOTNULL THEN
        UPDATE tierline.sessions SET tenant = _tenant WHERE name = _name AND tenant <> _tenant;
    END IF;
    IF _outcome = 'stored' AND _erase THEN
        PERFORM tierline.forget_waiters(_name);
    END IF;
    RETURN _outcome;
END $$;
